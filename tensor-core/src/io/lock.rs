//! Taking turns at a path, among threads and processes.

use crate::io::source::Stamp;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::PathBuf;

/// A locked file that exists only while it is held. The system unlocks one that a killed process left.
pub(super) struct Lock {
    path: PathBuf,
    _file: File,
}

impl Lock {
    /// Waits until nobody else holds the lock at `path`.
    pub(super) fn acquire(path: PathBuf) -> io::Result<Self> {
        loop {
            let file = match File::options().write(true).create(true).truncate(false).open(&path) {
                // Another user's.
                Err(error) if error.kind() == ErrorKind::PermissionDenied => File::open(&path).map_err(|_| error)?,
                opened => opened?,
            };
            // Some network file systems have no locks, which is no reason to lose the save.
            if file.lock().is_err_and(|error| error.kind() == ErrorKind::Interrupted) {
                continue;
            }
            // Whoever held it before has removed that file, and a third may hold a new one.
            if Stamp::of(&file.metadata()?).is_at(&path) {
                return Ok(Self { path, _file: file });
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
