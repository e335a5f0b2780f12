//! Marker files: those from which a reader concludes that a folder is complete.

use std::cmp::Reverse;

/// What a marker says. Within a folder they are sent in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    /// It lists the folder's other files, as PyTorch's `.metadata` does.
    Index,
    /// It says that the folder is finished, as Spark's `_SUCCESS` does, or names the newest finished one.
    Seal,
}

/// Names in lower case, without leading dots and underscores, and without extensions.
const INDEX_STEMS: &[&str] = &[
    "checkpoint_metadata",
    "common_metadata",
    "index",
    "manifest",
    "metadata",
    "snapshot_metadata",
    "trainer_state",
];
const SEAL_STEMS: &[&str] = &[
    "checkpoint",
    "commit",
    "commit_success",
    "committed",
    "complete",
    "completed",
    "done",
    "finished",
    "latest",
    "latest_checkpointed_iteration",
    "ready",
    "success",
];
const INDEX_ENDINGS: &[&str] = &[".index", ".index.json", ".metadata"];
const SEAL_ENDINGS: &[&str] = &[".complete", ".done", ".success"];

/// When a marker is sent: those of deeper folders first, since an outer one vouches for them too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn {
    depth: Reverse<usize>,
    role: Role,
}

/// The path's folder, with its final slash.
pub fn folder(path: &[u8]) -> &[u8] {
    &path[..path.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1)]
}

/// `None` for an ordinary file, which sorts before every marker.
pub fn turn(path: &[u8]) -> Option<Turn> {
    let name = String::from_utf8_lossy(&path[folder(path).len()..]).to_lowercase();
    let bare = name.trim_start_matches(['.', '_']);
    let (stem, extension) = bare.split_once('.').unwrap_or((bare, ""));
    let ends_with = |endings: &[&str]| endings.iter().any(|ending| name.ends_with(ending));
    // `latest` and `checkpoint` name the newest checkpoint, but `latest.pt` and `checkpoint.pt` are data.
    let is_seal = SEAL_STEMS.contains(&stem) && ["", "json", "txt"].contains(&extension);
    let role = if is_seal || ends_with(SEAL_ENDINGS) {
        Role::Seal
    } else if INDEX_STEMS.contains(&stem) || ends_with(INDEX_ENDINGS) {
        Role::Index
    } else {
        return None;
    };
    Some(Turn { depth: Reverse(path.iter().filter(|byte| **byte == b'/').count()), role })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markers_follow_data_and_outer_ones_follow_inner_ones() {
        for data in
            ["step/__0_0.distcp", "checkpoint.pt", "latest.pt", "latest/model.safetensors", "done-list.txt"]
        {
            assert_eq!(turn(data.as_bytes()), None, "{data}");
        }
        let turns = [
            "a/b/_CHECKPOINT_METADATA",
            "a/.metadata",
            "a/_SUCCESS",
            "model.safetensors.index.json",
            "latest",
        ]
        .map(|path| turn(path.as_bytes()).unwrap());
        assert!(turns.is_sorted_by(|earlier, later| earlier < later), "{turns:?}");
    }
}
