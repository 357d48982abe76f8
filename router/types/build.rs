fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../proto/shard.proto");
    let files = protox::compile(["shard.proto"], ["../../proto"])?;
    // Each sequence and each shard gets a copy of an image, and these share their memory.
    let client = tonic_prost_build::configure().bytes(".lorabay.Image.features");
    Ok(client.build_server(false).compile_fds(files)?)
}
