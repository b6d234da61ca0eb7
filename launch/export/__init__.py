"""`ugnn export`: a trained model as an ONNX file that takes a graph of any size."""
