"""Trained models as expressions: XGBoost's, ONNX's and lwtnn's. Importing this imports none of those."""
