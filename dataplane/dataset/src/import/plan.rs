//! An import's plan, as it is stored.
//!
//! The file `pages` has one manifest page for each part, and workers lock byte N of it to work on part N. The file
//! `plan` is the *outline*: a record of the revision-to-be, and of where each page begins. The outline is written last,
//! and removing it voids the plan.

use anyhow::{Context as _, Result};
use millrace_core::record;
use millrace_protocol::dataset::Revision;
use serde::{Deserialize, Serialize};

use super::parts::{Part, Parts};
use crate::{
    manifest::{Page, Piece},
    store::{Directory, File},
};

pub const OUTLINE: &str = "plan";
pub const PAGES: &str = "pages";

/// What the outline says of one part.
#[derive(Serialize, Deserialize)]
pub struct PartOutline {
    /// Where its page begins in `pages`.
    offset: u64,
    pub bytes_to_do: u64,
}

pub struct Plan {
    /// The revision that the import will make, with no digest yet.
    pub revision: Revision,
    pub parts: Vec<PartOutline>,
    pages: File,
}

impl Plan {
    /// Cuts the pieces into parts, and stores them as the plan for `revision`.
    pub async fn write(
        directory: &Directory,
        revision: Revision,
        source_id: &str,
        pieces: impl Iterator<Item = Piece>,
    ) -> Result<()> {
        let mut pages = directory.draft().await?;
        let mut parts = Vec::new();
        for Part { pieces, bytes_to_do } in Parts::new(pieces, revision.bytes) {
            parts.push(PartOutline { offset: pages.file.len, bytes_to_do });
            pages.file.append(&Page { source: source_id.into(), pieces }.encode()?).await?;
        }
        pages.file.sync().await?;
        pages.finish(PAGES).await?;

        let mut outline = directory.draft().await?;
        outline.file.append(&record::stored(&(revision, parts))).await?;
        outline.finish(OUTLINE).await
    }

    /// The directory's plan, or `None` if that is unfinished or void.
    pub async fn open(directory: &Directory) -> Result<Option<Self>> {
        let outline = directory.open(OUTLINE).await?;
        let pages = directory.open(PAGES).await?;
        let (Some(outline), Some(pages)) = (outline, pages) else { return Ok(None) };

        let (revision, parts) = record::decode(&outline.read_to_vec(0, outline.len.try_into()?).await?)?;
        Ok(Some(Self { revision, parts, pages }))
    }

    /// A part's page, as it was planned.
    pub async fn page(&self, part: usize) -> Result<Page> {
        let mut offset = self.parts[part].offset;
        self.pages.next_page(&mut offset).await?.context("the import's plan is cut short")
    }

    /// Acquires a part's lock unless another worker has it, and returns whether it did.
    pub async fn try_lock(&self, part: usize) -> Result<bool> {
        self.pages.try_lock(part as u64).await
    }

    pub async fn unlock(&self, part: usize) -> Result<()> {
        self.pages.unlock(part as u64).await
    }
}
