fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../proto");
    let files = protox::compile(["jetstream.proto", "multi_lora_decoding.proto"], ["../proto"])?;
    Ok(tonic_prost_build::configure().build_client(false).compile_fds(files)?)
}
