//! S3 and its look-alikes.

mod archive;
mod bucket;
mod client;
mod credentials;
mod leftovers;
mod upload;
mod vault;
pub mod wording;

pub use self::{
    archive::S3Archive,
    bucket::{Bucket, ListedObject, Page, Settings},
    credentials::WebIdentity,
    upload::{File, Uploaded, Uploader},
    vault::Vault,
};
