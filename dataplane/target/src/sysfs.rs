//! Reading what sysfs says of block devices.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// The sysfs folder of the block device with this number.
pub(crate) fn block_device(number: u64) -> PathBuf {
    format!("/sys/dev/block/{}:{}", rustix::fs::major(number), rustix::fs::minor(number)).into()
}

/// An attribute's text, without the newline and the spaces with which the kernel pads it.
pub(crate) fn read(attribute: &Path) -> Option<String> {
    fs::read_to_string(attribute).ok().map(|text| text.trim().to_owned())
}
