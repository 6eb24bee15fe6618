use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use crate::cpu::Pool;
use crate::cpu::stages::Stage;

fn counters(count: usize) -> Vec<AtomicUsize> {
    (0..count).map(|_| AtomicUsize::new(0)).collect()
}

fn bump(counter: &AtomicUsize) {
    counter.fetch_add(1, Relaxed);
}

fn all_are(counters: &[AtomicUsize], value: usize) -> bool {
    counters.iter().all(|counter| counter.load(Relaxed) == value)
}

#[test]
fn a_pool_needs_a_sensible_number_of_threads() {
    for threads in [0, 100_000] {
        assert!(Pool::new(threads).err().unwrap().to_string().contains("choose 1 to"));
    }
}

#[test]
fn every_thread_runs_each_job_even_after_parking() {
    let (pool, runs) = (Pool::new(5).unwrap(), counters(5));
    for round in 1..=6 {
        pool.run(&|thread| bump(&runs[thread]));
        assert!(all_are(&runs, round));
        if round == 3 {
            thread::sleep(Duration::from_millis(50));
        }
    }
}

#[test]
fn each_item_runs_once_and_after_the_stage_before() {
    for threads in [1, 2, 7] {
        let pool = Pool::new(threads).unwrap();
        for items in [0, 1, 5, 200] {
            let runs = [counters(items), counters(3), counters(items)];
            pool.run_stages(&[Stage::new(items), Stage::new(3), Stage { items, stealable: 2 }], &|task| {
                assert!(runs[..task.stage].iter().all(|earlier| all_are(earlier, 1)));
                bump(&runs[task.stage][task.item]);
            });
            assert!(runs.iter().all(|stage| all_are(stage, 1)));
        }
    }
}

#[test]
fn the_share_of_a_thread_that_is_held_up_is_stolen() {
    let (pool, runs) = (Pool::new(3).unwrap(), counters(2));
    pool.run_stages(&[Stage::new(30); 2], &|task| {
        if task.item == 0 {
            pool.wait_until(|| all_are(&runs[task.stage..=task.stage], 29));
        }
        bump(&runs[task.stage]);
    });
    assert!(all_are(&runs, 30));
}

#[test]
fn a_busy_pool_runs_a_job_on_its_caller() {
    let (pool, runs) = (Pool::new(3).unwrap(), counters(10));
    pool.run(&|_| pool.for_each_chunk(10, 3, |range| runs[range].iter().for_each(bump)));
    assert!(all_are(&runs, 3));
}

#[test]
fn a_panic_reaches_the_caller_and_spares_the_pool() {
    let pool = Pool::new(3).unwrap();
    let fail_if = |failing: bool| assert!(!failing, "broken");
    let jobs: [&dyn Fn(); 4] = [
        &|| pool.run(&|thread| fail_if(thread == 0)),
        &|| pool.run(&|thread| fail_if(thread == 2)),
        &|| pool.run_stages(&[Stage::new(9); 2], &|task| fail_if(task.item == 7)),
        &|| pool.run_stages(&[Stage { items: 9, stealable: 0 }; 2], &|task| fail_if(task.owner == 0)),
    ];
    for job in jobs {
        assert_eq!(catch_unwind(AssertUnwindSafe(job)).unwrap_err().downcast_ref(), Some(&"broken"));
        let runs = counters(3);
        pool.run(&|thread| bump(&runs[thread]));
        assert!(all_are(&runs, 1));
    }
}
