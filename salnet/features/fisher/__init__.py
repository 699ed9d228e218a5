"""Fisher vectors."""
