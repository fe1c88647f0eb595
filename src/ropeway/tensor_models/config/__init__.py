"""Reading, completing and checking a `config.pbtxt`."""
