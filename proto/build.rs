//! Generates the Rust types and services from `schema/`, with no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=schema");
    // The other files are reached through imports.
    let roots = ["pdpb.proto", "raft_cmdpb.proto", "tikvpb.proto"];
    let descriptors = protox::compile(roots, ["schema"])?;
    tonic_prost_build::configure().bytes(".").generate_default_stubs(true).compile_fds(descriptors)?;
    Ok(())
}
