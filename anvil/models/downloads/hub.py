"""Listing and downloading the files of a Hugging Face repository. All I/O here blocks.

huggingface_hub supplies the token, endpoint and proxies. The download is implemented here, because
the library's restarts from the first byte after an interruption.
"""

import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from attrs import frozen

from anvil.models.cache import InstallError, ProgressCallback, require_engine_extra

with require_engine_extra():
    import httpx2
    import huggingface_hub
    from huggingface_hub import errors
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

READ_TIMEOUT_S = 60
_GIB = 2**30


@frozen
class HubFile:
    path: str
    size: int
    digest: str
    has_sha256: bool  # Whether `digest` is the content's SHA-256, as for every large file.


@frozen
class HubRepository:
    """One commit of a repository."""

    name: str
    commit: str
    files: Mapping[str, HubFile]
    endpoint: str | None

    def find_cached_file(self, path: str) -> Path | None:
        """Return the copy of `path` in the Hugging Face cache, or None if there is none."""
        cached_path = huggingface_hub.try_to_load_from_cache(self.name, path, revision=self.commit)
        return Path(cached_path) if isinstance(cached_path, str) else None

    def download_file(self, path: str, directory: Path, on_progress: ProgressCallback) -> Path:
        """Download `path` into `directory`, whose lock the caller holds, and return the file.

        The file is created only after the download is complete and verified.
        """
        file, output_path = self.files[path], directory / self.commit / path
        if output_path.exists():
            return output_path
        partial_path = directory / f"{file.digest}.partial"
        with partial_path.open("ab") as output:
            while (start_offset := output.tell()) < file.size:
                _require_disk_space(directory, file, file.size - start_offset)
                with _translate_hub_errors(self.name):
                    self._download_remainder(file, output, on_progress)
                if output.tell() <= start_offset:
                    raise InstallError(f"The download of {path} stopped. Try again to resume it.")
            output.flush()
            os.fsync(output.fileno())
        _verify_download(partial_path, file, on_progress)
        output_path.parent.mkdir(parents=True, exist_ok=True)
        return partial_path.replace(output_path)

    def _download_remainder(
        self, file: HubFile, output: BinaryIO, on_progress: ProgressCallback
    ) -> None:
        """Append the remaining bytes of `file` to `output`, until the connection ends."""
        url = huggingface_hub.hf_hub_url(
            self.name, file.path, revision=self.commit, endpoint=self.endpoint
        )
        range_headers = {"Range": f"bytes={output.tell()}-", "Accept-Encoding": "identity"}
        with huggingface_hub.get_session().stream(
            "GET", url, headers=build_hf_headers() | range_headers, timeout=READ_TIMEOUT_S
        ) as response:
            huggingface_hub.hf_raise_for_status(response)
            if response.status_code != 206:
                output.seek(0)
                output.truncate()
            try:
                for chunk in response.iter_bytes():
                    output.write(chunk)
                    on_progress(f"Downloading {file.path}", output.tell(), file.size)
                    if output.tell() > file.size:
                        return
            except httpx2.TransportError:
                return


def find_repository(name: str, endpoint: str | None = None) -> HubRepository:
    """Fetch the file listing of the latest commit of `name`. Raise `InstallError` on failure."""
    api = huggingface_hub.HfApi(endpoint)
    with _translate_hub_errors(name):
        commit = str(api.model_info(name, timeout=READ_TIMEOUT_S).sha)
        entries = list(api.list_repo_tree(name, recursive=True, revision=commit))
    files = [
        HubFile(
            entry.path,
            entry.size,
            entry.lfs.sha256 if entry.lfs else entry.blob_id,
            has_sha256=bool(entry.lfs),
        )
        for entry in entries
        if isinstance(entry, huggingface_hub.RepoFile)
    ]
    if not commit.isalnum() or any(map(_is_outside_repository, files)):
        raise InstallError(f"The listing of {name} names a file outside the repository.")
    return HubRepository(name, commit, {file.path: file for file in files}, endpoint)


def _is_outside_repository(file: HubFile) -> bool:
    path = PurePosixPath(file.path)
    return path.is_absolute() or ".." in path.parts or not file.digest.isalnum()


def _require_disk_space(directory: Path, file: HubFile, required_bytes: int) -> None:
    if (free_bytes := shutil.disk_usage(directory).free) < required_bytes:
        raise InstallError(
            f"{file.path} needs {required_bytes / _GIB:.1f} GiB, and {directory} has "
            f"{free_bytes / _GIB:.1f} GiB free. "
            "Free some space, or set XDG_CACHE_HOME to use another cache directory."
        )


def _verify_download(partial_path: Path, file: HubFile, on_progress: ProgressCallback) -> None:
    digest, size = hashlib.sha256(), 0
    with partial_path.open("rb") as partial_file:
        while chunk := partial_file.read(2**24):
            digest.update(chunk)
            size += len(chunk)
            on_progress(f"Checking {file.path}", size, file.size)
    if size != file.size or (file.has_sha256 and digest.hexdigest() != file.digest):
        partial_path.unlink()
        raise InstallError(
            f"{file.path} has the wrong size or checksum, and was deleted. Try again."
        )


@contextmanager
def _translate_hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise InstallError(
            f"{name} is gated. Accept its terms on Hugging Face, and set HF_TOKEN."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise InstallError(
            f"Hugging Face has no model {name}. Check the spelling; if it is private, set HF_TOKEN."
        ) from error
    except errors.HfHubHTTPError as error:
        status = f"{error.response.status_code} {error.server_message or ''}".strip()
        raise InstallError(f"Hugging Face refused {name}: {status}") from error
    except (httpx2.HTTPError, errors.OfflineModeIsEnabled) as error:
        raise InstallError(
            f"Cannot reach Hugging Face for {name} ({error}). Try again: the download resumes."
        ) from error
