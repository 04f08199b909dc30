"""The cases, fitting and evaluation of substitutes, complements and the fallback for rare items."""
