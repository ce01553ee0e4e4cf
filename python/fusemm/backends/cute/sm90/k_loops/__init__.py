"""The ways in which Hopper's shell can multiply a tile. `protocol.py` says what each must offer."""
