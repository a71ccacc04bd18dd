"""What every stage shares on top of `onnx_ir`: sizes, facts, weights, order and saving."""
