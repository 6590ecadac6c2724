"""A folder that changes as a ConfigMap's mount does in Kubernetes."""

import shutil


def update_config_map(mount, version, files):
    """Writes a new folder, moves the link `..data` to it, and deletes the old folder."""
    for name, text in files.items():
        (file := mount / f"..v{version}" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    (mount / "..data_tmp").symlink_to(f"..v{version}")
    (mount / "..data_tmp").replace(mount / "..data")
    for name in {name.partition("/")[0] for name in files}:
        if not (mount / name).is_symlink():
            (mount / name).symlink_to(f"..data/{name}")
    shutil.rmtree(mount / f"..v{version - 1}", ignore_errors=True)
