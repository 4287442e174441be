"""`study kv-sharing`: what it costs when heads share their keys and values."""
