"""Next-item vectors: one table of unit vectors, in which a session's recent items predict the next one.

The loss is a sampled softmax over the observed item and a draw of negatives that a batch shares.
"""
