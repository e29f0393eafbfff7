"""Installs a plugin into a folder that is on the path."""


def install(folder, name, source, entry_points):
    """Leave what an installer would."""
    (folder / f"{name}.py").write_text(source)
    (record := folder / f"{name}-1.0.dist-info").mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{key} = {value}\n" for key, value in entries.items())
            for group, entries in entry_points.items()
        )
    )
