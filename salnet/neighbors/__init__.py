"""k-means, the faiss index and the memory bank."""
