"""Model-independent int8 quantization of transformers for ONNX Runtime on a CPU."""
