"""Head redundancy: how a layer's attention heads share their work at each input length."""
