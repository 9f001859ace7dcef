"""Real bits on an erasure channel: quantizer, codes, retransmission, compression and resource allocation."""
