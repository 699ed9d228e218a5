"""Windows on another kind of feature's map."""
