"""Snapshots of a directory's content."""


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def read_files(directory):
    return {p.relative_to(directory): p.read_bytes() for p in directory.rglob("*") if p.is_file()}
