use tonic_prost_build::configure;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../proto");
    // Each sample and each shard gets a copy of an image, and these share their memory.
    let client = configure().bytes(".lorabay.Image.features").build_server(false);
    client.compile_fds(protox::compile(["shard.proto"], ["../proto"])?)?;
    let jetstream = protox::compile(["jetstream.proto", "multi_lora_decoding.proto"], ["../proto"]);
    Ok(configure().build_client(false).compile_fds(jetstream?)?)
}
