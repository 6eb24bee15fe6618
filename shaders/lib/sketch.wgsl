// 32 columns of a sketch's input. Each is step × (±1 ±2 ±4 ±8), with a bit for each sign.
struct Planes { bits: vec4<u32>, step: f32 }
