//! The memory that a node needs for the index of a large Dataset.

use std::{io::Write, path::Path, time::Instant};

use anyhow::{Context, Result};
use millrace_dataset::{
    index::{Index, Scratch},
    manifest::{Kind, Location, Object, Page, Piece},
};

const FILES_PER_PAGE: usize = 10_000;
const LOOKUPS: u32 = 100_000;

fn path(file: usize) -> String {
    format!("train/n{:08}/image_{file:010}.jpeg", file / 1000)
}

fn pages(files: usize) -> impl Iterator<Item = Page> {
    let piece = |file| Piece {
        object: Object::new(path(file).as_bytes(), Kind::File, 100_000, ""),
        number: 0,
        place: Some(Location {
            pack: file as u64 / 1000,
            offset: file as u64 % 1000 * 100_000,
            digest: [1; 32],
        }),
        repack: false,
    };
    (0..files).step_by(FILES_PER_PAGE).map(move |first| Page {
        source: String::new(),
        pieces: (first..files.min(first + FILES_PER_PAGE)).map(piece).collect(),
    })
}

pub fn measure(folder: &Path, files: usize) -> Result<()> {
    let mut digest = Default::default();
    for piece in pages(files).flat_map(|page| page.pieces) {
        piece.add_to(&mut digest);
    }

    let began = Instant::now();
    let (reader, mut writer) = std::io::pipe()?;
    std::thread::spawn(move || {
        pages(files).try_for_each(|page| anyhow::Ok(writer.write_all(&page.encode()?)?))
    });
    let index = Index::read(reader, &digest.finalize().to_string(), Scratch::new(folder))?;
    let read = began.elapsed();

    let began = Instant::now();
    for _ in 0..LOOKUPS {
        index.find(path(fastrand::usize(..files)).as_bytes()).context("a file is missing")?;
    }
    let lookup = began.elapsed() / LOOKUPS;
    let status = std::fs::read_to_string("/proc/self/status")?;
    let [own, cached] = ["RssAnon:", "RssFile:"]
        .map(|name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default().trim());
    println!(
        "the index of {files} files is read in {read:.0?}, and finds a path in {lookup:.0?}; it takes {own} of memory, \
         and {cached} of page cache that the kernel can take back"
    );
    Ok(())
}
