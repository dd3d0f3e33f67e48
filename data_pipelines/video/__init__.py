"""Video and audio decoding with PyAV, on a continuous timeline."""
