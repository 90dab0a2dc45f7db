from speckle_runner.io.output.directory import resolve_output_directory


def test_default_output_directories_are_unique():
    assert len({resolve_output_directory(None) for _ in range(200)}) == 200
