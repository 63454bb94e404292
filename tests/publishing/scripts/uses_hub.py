"""Changes the Hub in many ways, and downloads from it. It never imports torch."""

import os
import subprocess
import sys
from pathlib import Path

import huggingface_hub as hub

endpoint = os.environ["HF_ENDPOINT"]
os.environ["HF_HUB_OFFLINE"] = "0"
Path("folder").mkdir()
Path("folder/README.md").write_text("---\nlicense: mit\n---\nA card")
Path("folder/weights.bin").write_bytes(os.urandom(100_000))
Path("folder/empty").touch()
apis, is_current = [hub.HfApi()], int(hub.__version__.split(".")[0]) >= 2
if is_current:  # an endpoint that only the code knows, which older versions cannot commit to
    apis.append(hub.HfApi(endpoint.replace("127.0.0.1", "localhost"), token="hf_other"))
for api in apis:
    for kind in ("model", "dataset"):
        assert api.create_repo("new", repo_type=kind, exist_ok=True).endswith("/me/new")
        new = {"repo_id": "me/new", "repo_type": kind}
        assert api.upload_folder(folder_path="folder", delete_patterns="*.old", **new).oid
        api.upload_file(path_or_fileobj=b"text", path_in_repo="a", create_pr=True, **new)
        api.upload_folder(folder_path="folder", run_as_future=True, **new).result()
        api.create_branch(branch="trial", **new)
        api.create_tag(tag="v1", **new)
        assert api.repo_info(revision="trial", **new).id == "me/new"
        assert not api.file_exists(filename="absent", **new)
    api.delete_file("file.txt", "me/existing")
    api.delete_tag("me/existing", tag="v0")
    api.delete_branch("me/existing", branch="old")
    api.super_squash_history("me/existing", branch="main")
    api.move_repo("me/existing", "me/moved")
    api.delete_repo("me/existing")
with hub.HfFileSystem().open("me/new/notes.txt", "w") as file:
    file.write("notes")
if hasattr(hub, "upload_large_folder"):
    hub.upload_large_folder("me/new", "folder", repo_type="model", print_report=False)
if is_current:
    # Older versions validate a card at huggingface.co, whatever the endpoint.
    hub.ModelCard("---\nlicense: mit\n---\nA card").push_to_hub("me/new")
    command = "huggingface_hub.cli.hf"
    subprocess.run([sys.executable, "-m", command, "upload", "me/other", "folder"], check=True)
print(Path(hub.hf_hub_download("me/existing", "file.txt")).read_text())
assert hub.get_paths_info("me/existing", ["file.txt"])[0].size
assert Path(hub.snapshot_download("me/existing", local_dir="copy"), "file.txt").exists()
