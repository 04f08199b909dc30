"""Skip-gram with negative sampling (SGNS), whose result does not depend on the number of threads."""
