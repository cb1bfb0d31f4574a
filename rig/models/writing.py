"""This module holds what the writers of GGUF files have in common."""

import gguf


def finish(writer: gguf.GGUFWriter) -> None:
    """Write out everything that was added to `writer`, and close its file."""
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
