// The Python bindings of one kernel set, and the tape: a list of kernel launches that is recorded
// once and replayed, as a CUDA graph is. A kernel set is these sources, built for one instruction
// set.
//
// Each set is an extension module of its own, so the linker can never hand one set a function that
// was compiled for another. Buffers arrive as addresses: kernels/cpu/device.py checks them and
// keeps them alive.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>

#include <chrono>
#include <functional>
#include <mutex>
#include <vector>

#include "attention.h"
#include "bidirectional.h"
#include "coded.h"
#include "collectives.h"
#include "compressed_attention.h"
#include "compressor.h"
#include "convolution.h"
#include "experts.h"
#include "indexer.h"
#include "linear.h"
#include "logprobs.h"
#include "low_rank.h"
#include "qsrt.h"
#include "recurrent.h"
#include "routing.h"
#include "sets.h"
#include "streams.h"
#include "viterbi.h"

namespace nb = nanobind;

namespace TAILRACE_SET {

struct Tape {
  std::vector<std::function<void(Pool&)>> launches;
};

// The timing of one kernel launch, while profiling.
struct Lap {
  const char* kernel;
  int outputs = 0, inputs = 0;  // The shape of the kernel's matrix, if it has one.
  double seconds = 0;

  void note(const Matrix& matrix) { outputs = matrix.n, inputs = matrix.k; }
  void note(const auto&) {}
};

struct Device {
  explicit Device(int threads) : pool(threads) {}

  template <class Work>
  void run(const Work& work) {
    nb::gil_scoped_release release;
    std::lock_guard lock(busy);
    work(pool);
  }

  Pool pool;
  std::mutex busy;
  Tape* recording = nullptr;
  bool profiling = false;
  std::vector<Lap> laps;
};

// Python passes a pointer as an address, and strided rows as (address, stride).
template <class T>
using Argument = std::conditional_t<
    std::is_pointer_v<T>, uintptr_t,
    std::conditional_t<std::is_same_v<T, Strided>, std::pair<uintptr_t, int64_t>, T>>;

template <class T>
T from_argument(Argument<T> argument) {
  if constexpr (std::is_pointer_v<T>) return reinterpret_cast<T>(argument);
  else if constexpr (std::is_same_v<T, Strided>)
    return {from_argument<float*>(argument.first), argument.second};
  else return argument;
}

// Returns a method that runs the op, or adds it to the tape being recorded.
template <class... Args>
auto launcher(const char* name, void (*op)(Pool&, Args...)) {
  return [name, op](Device& device, Argument<Args>... args) {
    const auto launch = [=, &device](Pool& pool) {
      using Clock = std::chrono::steady_clock;
      const auto start = device.profiling ? Clock::now() : Clock::time_point();
      op(pool, from_argument<Args>(args)...);
      if (!device.profiling) return;
      Lap& lap = device.laps.emplace_back(Lap{name});
      lap.seconds = std::chrono::duration<double>(Clock::now() - start).count();
      (lap.note(args), ...);
    };
    if (device.recording) device.recording->launches.emplace_back(launch);
    else device.run(launch);
  };
}

// The kernel sets that this processor and its operating system can run, best first.
nb::list runnable_sets() {
  nb::list sets;
  for (const KernelSet& set : kernel_sets())
    if (set.runs) sets.append(set.name);
  return sets;
}

template <class Cache>
void define_cache(nb::module_& module, const char* name) {
  nb::class_<Cache>(module, name)
      .def("__init__",
           [](Cache* self, uintptr_t data, int64_t block_bytes, int heads, int head_dim) {
             new (self) Cache{from_argument<char*>(data), block_bytes, heads, head_dim};
           })
      .def_static("head_bytes", &Cache::head_bytes);
}

void define(nb::module_& module) {
  module.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  module.attr("MAX_LATENT_WIDTH") = kMaxLatentWidth;
  module.attr("MAX_INDEX_DIM") = kMaxIndexDim;
  module.attr("MAX_EXPERTS") = kMaxExperts;
  module.attr("MAX_TAPS") = kMaxTaps;
  module.attr("MAX_STATE_DEPTH") = kMaxStateDepth;
  module.attr("MAX_STREAMS") = kMaxStreams;
  module.attr("OUTBOX_BYTES") = sizeof(Outboxes);
  module.def("runnable_sets", runnable_sets);
  module.def("linear_scratch_bytes", linear_scratch_bytes);
  module.def("mix_scratch_bytes", mix_scratch_bytes);
  module.def("coded_scratch_bytes", coded_scratch_bytes);
  module.def("coded_scratch_bytes", qsrt_scratch_bytes);
  module.def("index_scratch_floats", index_scratch_floats);
  module.def("sampler_scratch_floats", sampler_scratch_floats);

  nb::enum_<Format>(module, "Format")
      .value("float32", Format::float32)
      .value("float16", Format::float16)
      .value("bfloat16", Format::bfloat16)
      .value("int8", Format::int8)
      .value("quantized", Format::quantized);

  nb::enum_<Extension>(module, "Extension")
      .value("avx512bf16", Extension::avx512bf16)
      .value("amx", Extension::amx);

  nb::enum_<Number>(module, "Number")
      .value("int8", Number::int8)
      .value("uint8", Number::uint8)
      .value("e4m3", Number::e4m3)
      .value("e8m0", Number::e8m0)
      .value("float16", Number::float16)
      .value("bfloat16", Number::bfloat16)
      .value("float32", Number::float32);

  nb::class_<Quantization>(module, "Quantization")
      .def("__init__",
           [](Quantization* self, int bits, int zero, int largest, bool fp8, bool tabled,
              float unit, int columns, bool ordered, std::array<uint8_t, 16> table) {
             new (self)
                 Quantization{bits, zero, largest, fp8, tabled, unit, columns, ordered, table};
           })
      .def("set_factor", &Quantization::set_factor);

  nb::enum_<Function>(module, "Function")
      .value("identity", Function::identity)
      .value("sigmoid", Function::sigmoid)
      .value("swish", Function::swish)
      .value("relu2", Function::relu2)
      .value("gelu", Function::gelu);

  nb::class_<Activation>(module, "Activation")
      .def("__init__",
           [](Activation* self, Function function, float linear, float cubic, float limit,
              float shift) { new (self) Activation{function, linear, cubic, limit, shift}; });

  nb::class_<Matrix>(module, "Matrix")
      .def("__init__", [](Matrix* self, Format format, int n, int k,
                          int count) { new (self) Matrix{format, n, k, count}; })
      .def_prop_ro("panel_width", &Matrix::panel_width)
      .def_rw("quantization", &Matrix::quantization)
      .def("extend", [](Matrix& self, Extension extension) { self.extension = extension; })
      .def("set_order",
           [](const Matrix& self, uintptr_t order) {
             std::copy_n(from_argument<const int32_t*>(order), self.quantization.columns,
                         self.order());
           })
      .def("member", &Matrix::member)
      .def_prop_ro("bytes", &Matrix::bytes)
      .def("place", [](Matrix& self, uintptr_t data, uintptr_t damping) {
        self.data = from_argument<char*>(data);
        self.damping = from_argument<const float*>(damping);
      });

  nb::class_<Coded>(module, "Coded")
      .def("__init__",
           [](Coded* self, int bits, int count, int atoms, int matrices, int hidden, int rotation) {
             new (self) Coded{bits, count, atoms, matrices, hidden, rotation};
           })
      .def("place", [](Coded& self, nb::args addresses) {
        int next = 0;
        const auto set = [&]<class... T>(T&... parts) {
          ((parts = from_argument<T>(nb::cast<uintptr_t>(addresses[next++]))), ...);
        };
        set(self.tables, self.expand, self.reduce, self.scales, self.biases, self.input_scales,
            self.output_scales, self.output_bias);
      });

  nb::class_<Qsrt>(module, "Qsrt")
      .def("__init__",
           [](Qsrt* self, int count, int hidden, int channels, uintptr_t book, uintptr_t strips,
              uintptr_t bits, uintptr_t channel_scales, uintptr_t hidden_scales) {
             new (self) Qsrt{count,
                             hidden,
                             channels,
                             from_argument<const Codebook*>(book),
                             from_argument<uint16_t*>(strips),
                             from_argument<const uint8_t*>(bits),
                             from_argument<const f16*>(channel_scales),
                             from_argument<const f16*>(hidden_scales)};
           });

  define_cache<Float16Cache>(module, "Float16Cache");
  define_cache<Int8Cache>(module, "Int8Cache");

  nb::class_<Entries>(module, "Entries")
      .def("__init__",
           [](Entries* self, uintptr_t memory, int64_t block_stride, int width, int stride) {
             new (self) Entries{from_argument<f16*>(memory), block_stride, width, stride};
           });

  nb::class_<Ring>(module, "Ring")
      .def("__init__", [](Ring* self, uintptr_t memory, int64_t row_stride, int size, int width) {
        new (self) Ring{from_argument<f16*>(memory), row_stride, size, width};
      });

  nb::class_<Peers>(module, "Peers")
      .def("__init__", [](Peers* self, uintptr_t memory, uintptr_t status, int rank, int size) {
        new (self)
            Peers{from_argument<Outboxes*>(memory), from_argument<Status*>(status), rank, size};
      });

  nb::class_<Tape>(module, "Tape").def(nb::init<>()).def("__len__", [](const Tape& self) {
    return self.launches.size();
  });

  nb::class_<Device>(module, "Device")
      .def(nb::init<int>())
      .def(
          "record", [](Device& self, Tape* tape) { self.recording = tape; }, nb::arg("tape").none())
      .def("replay",
           [](Device& self, const Tape& tape) {
             self.run([&](Pool& pool) {
               for (const auto& launch : tape.launches) launch(pool);
             });
           })
      .def_rw("profiling", &Device::profiling)
      .def("take_laps",
           [](Device& self) {
             nb::list laps;
             for (const Lap& lap : self.laps)
               laps.append(nb::make_tuple(lap.kernel, lap.outputs, lap.inputs, lap.seconds));
             self.laps.clear();
             return laps;
           })
      .def("pack", launcher("pack", pack))
      .def("pack_codes", launcher("pack_codes", pack_codes))
      .def("pack_factor", launcher("pack_factor", pack_factor))
      .def("prepare", launcher("prepare", prepare))
      .def("embed", launcher("embed", embed))
      .def("norm", launcher("norm", norm))
      .def("linear", launcher("linear", linear))
      .def("adapt", launcher("adapt", adapt))
      .def("route", launcher("route", route))
      .def("mix", launcher("mix", mix_experts))
      .def("mix_coded", launcher("mix_coded", mix_coded))
      .def("mix_coded", launcher("mix_qsrt", mix_qsrt))
      .def("pack_qsrt", launcher("pack_qsrt", pack_qsrt))
      .def("encode", launcher("encode", encode))
      .def("index", launcher("index", index_keys))
      .def("index_entries", launcher("index_entries", index_keys))
      .def("compress", launcher("compress", compress))
      .def("attend_compressed", launcher("attend_compressed", attend_compressed))
      .def("store_recent", launcher("store_recent", store_recent))
      .def("load_recent", launcher("load_recent", load_recent))
      .def("read_streams", launcher("read_streams", read_streams))
      .def("write_streams", launcher("write_streams", write_streams))
      .def("attend_latent", launcher("attend_latent", attend_latent))
      .def("store_kv", launcher("store_kv", store_kv<Float16Cache>))
      .def("store_kv", launcher("store_kv", store_kv<Int8Cache>))
      .def("attend", launcher("attend", attend<Float16Cache>))
      .def("attend", launcher("attend", attend<Int8Cache>))
      .def("attend_bidirectional", launcher("attend_bidirectional", attend_bidirectional))
      .def("pool", launcher("pool", pool_rows))
      .def("activate", launcher("activate", activate))
      .def("gate", launcher("gate", gate))
      .def("add", launcher("add", add))
      .def("clip", launcher("clip", clip))
      .def("cap", launcher("cap", cap))
      .def("convolve", launcher("convolve", convolve))
      .def("delta_rule", launcher("delta_rule", delta_rule))
      .def("scan", launcher("scan", scan))
      .def("copy_blocks", launcher("copy_blocks", copy_blocks))
      .def("select", launcher("select", select))
      .def("rotate", launcher("rotate", rotate))
      .def("rotate_tail", launcher("rotate_tail", rotate_tail))
      .def("scatter", launcher("scatter", scatter))
      .def("gather", launcher("gather", gather))
      .def("all_reduce", launcher("all_reduce", all_reduce))
      .def("all_gather", launcher("all_gather", all_gather))
      .def("localize", launcher("localize", localize))
      .def("accept", launcher("accept", accept))
      .def("sample", launcher("sample", sample))
      .def("rank", launcher("rank", rank));
}

}  // namespace TAILRACE_SET

#define DEFINE_MODULE(name) NB_MODULE(name, module)
DEFINE_MODULE(TAILRACE_MODULE) {
  // An engine that is still open at exit is not a leak worth a warning.
  nb::set_leak_warnings(false);
  TAILRACE_SET::define(module);
}
