"""Job documents: decoding, encoding, validation and differences."""
