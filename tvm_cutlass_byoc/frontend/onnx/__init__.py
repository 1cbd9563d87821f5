"""ONNX models: `reader` parses the file, and `ops` maps each op to Relax."""
