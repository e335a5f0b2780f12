//! Made-up parts of sysfs, for tests.

use std::{fs, path::Path};

/// Writes files under `root`. Each is given as its path and its text.
pub fn lay_out(root: &Path, files: &[(&str, &str)]) {
    for (path, text) in files {
        let path = root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
}
