"""A trained model as two files: one to share, and one with what comes from the user's data."""

from dataclasses import dataclass
from pathlib import Path

from gamrl_ray.errors import require
from gamrl_ray.results.records import Record
from gamrl_ray.storage import Bundle


def keep_private(bundle: Bundle, *names: str) -> None:
    """These groups of arrays and entries of the description stay out of the file to share."""
    bundle.info["private"] = [*bundle.info.get("private", []), *names]


@dataclass(frozen=True)
class ModelFiles:
    shared: Path
    private: Path

    def write(self, model: Bundle, record: Record) -> None:
        """Call before the record is written, since it gets the digest that ties the files to it."""
        names = model.info.get("private", [])
        shared = model.without(*names)
        if names:
            info = {name: shared.info.pop(name) for name in names if name in shared.info}
            private = Bundle(
                info, {k: v for k, v in model.arrays.items() if k not in shared.arrays}
            )
            private.write(self.private)
            shared.info["private_digest"] = private.digest()
        shared.write(self.shared)
        record.provenance["model_digest"] = shared.digest()

    def read(self, record: Record) -> Bundle:
        """With the private part, if its file is there."""
        require(self.shared.is_file(), f"{self.shared} is missing")
        model = Bundle.read(self.shared)
        require(
            record.provenance.get("model_digest") in (None, model.digest()),
            f"{self.shared} is not the model that this run trained",
        )
        if "private_digest" not in model.info or not self.private.is_file():
            return model
        private = Bundle.read(self.private)
        require(
            private.digest() == model.info["private_digest"],
            f"{self.private} belongs to another run",
        )
        return Bundle(model.info | private.info, model.arrays | private.arrays)
