"""DeepSpeed ZeRO, fed the way it is fast: few tensors, compiled blocks and one optimizer kernel."""
