fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../proto");
    let descriptors = protox::compile(["shard.proto"], ["../proto"])?;
    // Each sample and each shard gets a copy of an image, and these share their memory.
    let builder = tonic_prost_build::configure().bytes(".lorabay.Image.features");
    Ok(builder.build_server(false).compile_fds(descriptors)?)
}
