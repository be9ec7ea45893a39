//! A container's statistics, from the files of its cgroup in the guest.

use containerd_shim_protos::cgroups_v2::metrics::{MemoryStat, Metrics, PidsStat};
use containerd_shim_protos::protobuf::reflect::{RuntimeFieldType, RuntimeType};
use containerd_shim_protos::protobuf::{MessageField, MessageFull};

pub const FILES: [&str; 7] = [
    "cpu.stat",
    "memory.stat",
    "memory.events",
    "memory.current",
    "memory.max",
    "pids.current",
    "pids.max",
];

/// `texts` are those of [`FILES`], and may say anything.
pub fn parse(texts: &[String]) -> Metrics {
    let text = |place: usize| texts.get(place).map_or("", String::as_str);
    let number = |place| text(place).trim().parse().ok();
    Metrics {
        cpu: MessageField::some(by_name(text(0))),
        memory: MessageField::some(MemoryStat {
            usage: number(3).unwrap_or_default(),
            usage_limit: number(4).unwrap_or(u64::MAX),
            ..by_name(text(1))
        }),
        memory_events: MessageField::some(by_name(text(2))),
        pids: MessageField::some(PidsStat {
            current: number(5).unwrap_or_default(),
            limit: number(6).unwrap_or(u64::MAX),
            ..PidsStat::default()
        }),
        ..Metrics::default()
    }
}

/// containerd's fields have the names of Linux's lines.
fn by_name<M: MessageFull>(text: &str) -> M {
    let mut message = M::new();
    for (name, value) in text.lines().filter_map(|line| line.split_once(' ')) {
        if let Some(field) = M::descriptor().field_by_name(name)
            && let RuntimeFieldType::Singular(RuntimeType::U64) = field.runtime_field_type()
            && let Ok(value) = value.parse::<u64>()
        {
            field.set_singular_field(&mut message, value.into());
        }
    }
    message
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_fill_their_fields_and_all_else_is_passed_over() {
        let texts = [
            "usage_usec 7\npsi 1\nnew 2\nuser_usec x",
            "anon 4096",
            "oom_kill 1",
            "8192\n",
            "max\n",
        ];
        let metrics = parse(&texts.map(String::from));
        assert_eq!((metrics.cpu.usage_usec, metrics.cpu.user_usec), (7, 0));
        assert_eq!((metrics.memory.anon, metrics.memory.usage), (4096, 8192));
        assert_eq!(
            (metrics.memory.usage_limit, metrics.memory_events.oom_kill),
            (u64::MAX, 1)
        );
    }
}
