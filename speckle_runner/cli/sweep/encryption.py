"""Encryption of the jobs that a cluster launcher writes to disk, if their URLs have credentials.

The key is random, and reaches the jobs only through their environment.
"""

import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

from speckle_runner.errors import InputError

KEY_VARIABLE = "SPECKLE_JOB_KEY"


@dataclass(frozen=True)
class Encrypted[T]:
    """A value that stays encrypted when it is pickled again, as it is for a requeued job."""

    token: bytes

    def decrypt(self) -> T:
        """Return the value. The token is authenticated before it is unpickled."""
        from cryptography.fernet import Fernet

        if not (key := os.environ.get(KEY_VARIABLE)):
            raise InputError(
                f"the input URL has credentials, so the job needs the variable {KEY_VARIABLE} of "
                "the submitting process; let sbatch export it, as with SBATCH_EXPORT=ALL"
            )
        return cast(T, pickle.loads(Fernet(key).decrypt(self.token)))


@contextmanager
def encrypt_for_jobs[T](values: Sequence[T]) -> Iterator[list[Encrypted[T]]]:
    """Encrypt `values` with a new key, which processes that start within the context inherit."""
    import cloudpickle
    from cryptography.fernet import Fernet

    key = Fernet.generate_key()
    os.environ[KEY_VARIABLE] = key.decode()
    try:
        yield [Encrypted(Fernet(key).encrypt(cloudpickle.dumps(value))) for value in values]
    finally:
        del os.environ[KEY_VARIABLE]
