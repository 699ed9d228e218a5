"""Naive Bayes nearest neighbour over fixations."""
