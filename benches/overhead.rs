//! What a call costs before any byte moves: a small all-reduce on a group of one, in each form.

use std::hint::black_box;
use std::time::Instant;

use collectix::ReduceOp;
use criterion::Criterion;
use tokio::runtime;

fn main() {
    let criterion = &mut Criterion::default().configure_from_args();
    let group = collectix::local(1).unwrap().remove(0);
    let runtime = runtime::Builder::new_current_thread().build().unwrap();
    let mut buffer = [1.0_f32; 4];
    let mut forms = criterion.benchmark_group("overhead");

    forms.bench_function("blocking", |bencher| {
        bencher.iter(|| group.blocking().all_reduce(black_box(&mut buffer), ReduceOp::Sum).unwrap());
    });
    forms.bench_function("wait", |bencher| {
        bencher.iter(|| group.all_reduce(black_box(buffer), ReduceOp::Sum).wait().unwrap());
    });
    forms.bench_function("async", |bencher| {
        // The loop is inside the runtime, because entering it is not part of a call.
        bencher.iter_custom(|calls| {
            runtime.block_on(async {
                let start = Instant::now();
                for _ in 0..calls {
                    black_box(group.all_reduce(black_box(buffer), ReduceOp::Sum).await.unwrap());
                }
                start.elapsed()
            })
        });
    });
    forms.finish();
}
