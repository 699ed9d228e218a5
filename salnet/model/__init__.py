"""The `Classifier` (extractor, head and decision), its file and its ONNX export."""
