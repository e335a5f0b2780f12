//! Made-up parts of sysfs, for tests.

use std::{fs, path::Path};

/// Writes files under `root`. `files` is `PATH=TEXT` for each, joined by semicolons.
pub fn lay_out(root: &Path, files: &str) {
    for file in files.split(';') {
        let (path, text) = file.split_once('=').unwrap();
        let path = root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
}
