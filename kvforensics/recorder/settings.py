"""The environment variables by which `record` tells the server's processes what to do."""

DIRECTORY = "KVFORENSICS_RECORD"
PACKAGE = "KVFORENSICS_SGLANG_PACKAGE"
MAX_MB = "KVFORENSICS_RECORD_MAX_MB"
PYTHON = "KVFORENSICS_PYTHON"  # one that has kvforensics' requirements, where the server's has not
DEFAULT_MAX_MB = 4096
SUFFIX = ".kvt"
