//! Hands a buffer from one stream to another, with no event and no wait.

fn main() -> gpupool::Result<()> {
    let pool = gpupool::Pool::open("auto")?;
    let (copy, compute) = (pool.new_stream()?, pool.new_stream()?);

    let input = pool.alloc_from(&[1.0f32, 2.0, 3.0], &copy)?;
    let mut output = pool.alloc::<f32>(input.len(), &compute)?;
    output.copy_from(&input, &compute)?;

    assert_eq!(output.to_vec()?, [1.0, 2.0, 3.0]);
    println!("gpupool works on {}", pool.info()?.device);
    Ok(())
}
