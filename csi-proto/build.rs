//! Generates the bindings from the files in `proto/`.

fn main() -> std::io::Result<()> {
    println!("cargo:rerun-if-changed=proto");
    tonic_prost_build::configure()
        .compile_protos(&["proto/csi.proto", "proto/registration.proto"], &["proto"])
}
