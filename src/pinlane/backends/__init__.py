"""One lazily loaded file per vendor. The registry names them by string."""
