"""ONNX models: ONNX Runtime defines their answers, and their operators are lowered for one row."""
