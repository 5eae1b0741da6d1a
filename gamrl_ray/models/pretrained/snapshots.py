"""One revision of a model's files: finding them, and loading from them."""

import functools
import hashlib
import importlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gamrl_ray.errors import UserError, require
from gamrl_ray.storage import digest, shipped_folder

SAFE_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
PICKLES = "pytorch_model*.bin"


def library(name: str) -> Any:
    try:
        importlib.import_module("transformers").logging.disable_progress_bar()
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UserError(
            f"the package {error.name} is missing: pip install 'gamrl-ray[lm]'"
        ) from error


@dataclass(frozen=True)
class Access:
    """Where downloads go, and what may be loaded."""

    cache: Path | None = None
    remote_code: bool = False
    pickles: bool = False
    # In a stored run, which --trust opens up, the name that the model goes by.
    stored_as: str | None = field(default=None, compare=False)

    def advice(self, flag: str) -> str:
        return f"if you trust it, give {f'--trust {self.stored_as}' if self.stored_as else flag}"

    @property
    def patterns(self) -> list[str]:
        return SAFE_FILES + ["*.py"] * self.remote_code + [PICKLES] * self.pickles


@dataclass(frozen=True)
class Snapshot:
    # A hub id and its commit, or a folder and the hash of its files.
    name: str
    revision: str
    folder: Path
    access: Access

    @classmethod
    def find(cls, name: str, revision: str | None, access: Access) -> "Snapshot":
        library("transformers")
        folder = Path(name).expanduser().absolute()
        if not folder.is_dir():
            require(not name.startswith(("/", ".", "~")), f"there is no model's folder {name}")
            folder = _downloaded(name, revision, access)
            return cls(name, folder.name, folder, access)._checked()
        # The hash covers the same files whatever may be loaded.
        contents = _hash_of(_files(folder, Access(remote_code=True, pickles=True)))
        found = cls(str(folder), contents, folder, access)._checked()
        require(
            revision in (None, found.revision),
            f"{name} has changed: its revision is {found.revision}, and not {revision}",
        )
        return found

    def _checked(self) -> "Snapshot":
        require((self.folder / "config.json").is_file(), f"{self.name} has no config.json")
        require(
            any(file.suffix in (".safetensors", ".bin") for file in self.files()),
            f"{self.name} has no safetensors weights, and pickled ones can run code: "
            + self.access.advice("--allow-pickle"),
        )
        return self

    def files(self) -> list[Path]:
        return _files(self.folder, self.access)

    def load(self, kind: str, **options: Any) -> Any:
        """By one of transformers' Auto classes."""
        copy = shipped_folder(self.revision)
        try:
            return getattr(library("transformers"), kind).from_pretrained(
                copy if copy.is_dir() else self.folder,
                trust_remote_code=self.access.remote_code,
                **options,
            )
        except Exception as error:  # each architecture and file format raises its own kind
            if "trust_remote_code" in str(error):
                advice = self.access.advice("--trust-remote-code")
                raise UserError(f"{self.name} runs code of its own: {advice}") from None
            reason = str(error).strip().partition("\n")[0][:200]
            raise UserError(f"cannot load {self.name}: {reason}") from None

    def load_model(self, kind: str, **options: Any) -> Any:
        """Frozen, and with dropout off."""
        safetensors = None if self.access.pickles else True
        logging = library("transformers").logging
        before = logging.get_verbosity()
        logging.set_verbosity_error()
        try:
            model, report = self.load(
                kind, use_safetensors=safetensors, output_loading_info=True, **options
            )
        finally:
            logging.set_verbosity(before)
        # transformers would leave them random.
        missing = sorted(report["missing_keys"])
        require(not missing, f"{self.name} is another kind of model: it lacks {missing[:1]}")
        return model.eval().requires_grad_(False)


def _files(folder: Path, access: Access) -> list[Path]:
    return sorted({file for pattern in access.patterns for file in folder.glob(pattern)})


def _hash_of(files: list[Path]) -> str:
    stats = ((file, file.stat()) for file in files)
    return digest([[x.name, _sha256(x, stat.st_size, stat.st_mtime_ns)] for x, stat in stats])


@functools.cache
def _sha256(file: Path, size: int, modified: int) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _downloaded(name: str, revision: str | None, access: Access) -> Path:
    hub = library("huggingface_hub")
    errors = library("huggingface_hub.errors")
    try:
        return Path(
            hub.snapshot_download(
                name,
                revision=revision,
                cache_dir=access.cache and access.cache.expanduser(),
                allow_patterns=access.patterns,
                ignore_patterns=["*/*"],
            )
        ).absolute()
    except errors.GatedRepoError:
        problem = f"{name} is gated: accept its terms on the hub, and run `hf auth login`"
    except errors.RevisionNotFoundError:
        problem = f"{name} has no revision {revision}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = f"{name} is neither a folder nor a model on the hub that you can see"
    except OSError as error:
        status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
        cause = f"the hub answers {status}" if status else "the hub cannot be reached"
        problem = f"{name} is not in the cache, and {cause}: check its id, or give a folder"
    raise UserError(problem)
