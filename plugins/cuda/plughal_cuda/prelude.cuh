// Comes before every kernel's source.

namespace hal {

// A tensor with its length. A plain pointer takes a tensor too.
template <class T> struct span {
    T* items;
    size_t length;

    __device__ T& operator[](size_t index) const { return items[index]; }
    __device__ T* data() const { return items; }
    __device__ size_t size() const { return length; }
};

// The compiler describes a kernel's parameters as a list of numbers, which the host reads from the
// mangled name of `described<...>`.
namespace detail {

template <long long... Values> struct numbers {};
template <class... Parts> __device__ char described;

template <class T> constexpr char kind = 'V';
template <> constexpr char kind<bool> = 'b';
template <> constexpr char kind<float> = 'f';
template <> constexpr char kind<double> = 'f';
template <> constexpr char kind<signed char> = 'i';
template <> constexpr char kind<short> = 'i';
template <> constexpr char kind<int> = 'i';
template <> constexpr char kind<long> = 'i';
template <> constexpr char kind<long long> = 'i';
template <> constexpr char kind<unsigned char> = 'u';
template <> constexpr char kind<unsigned short> = 'u';
template <> constexpr char kind<unsigned> = 'u';
template <> constexpr char kind<unsigned long> = 'u';
template <> constexpr char kind<unsigned long long> = 'u';

// From the top: the size (32 bits), the alignment (16), NumPy's kind (8), a count (3), const (1)
// and the form (4). A vector that is given by value has its numbers' type, and their count.
template <int Form, class T, bool Const = false> struct item {
    static constexpr long long code =
        sizeof(T) << 32 | alignof(T) << 16 | kind<T> << 8 | Const << 4 | Form;
};
template <int Form, bool Const> struct item<Form, void, Const> : item<Form, char, Const> {};
template <int Form, class T, bool Const> struct item<Form, const T, Const> : item<Form, T, true> {};
template <int Form, class T, bool Const>
struct item<Form, volatile T, Const> : item<Form, T, Const> {};
template <int Form, class T, bool Const>
struct item<Form, const volatile T, Const> : item<Form, T, true> {};

template <class T> struct parameter : item<0, T> {};
template <class T> struct parameter<T*> : item<1, T> {};
template <class T> struct parameter<T* __restrict__> : item<1, T> {};
template <class T> struct parameter<span<T>> : item<2, T> {};

template <class T, int Count> struct vector {
    static constexpr long long code = item<0, T>::code | Count << 5;
};
#define HAL_VECTORS(name, T) \
    template <> struct parameter<name##2> : vector<T, 2> {}; \
    template <> struct parameter<name##3> : vector<T, 3> {}; \
    template <> struct parameter<name##4> : vector<T, 4> {};
HAL_VECTORS(char, signed char) HAL_VECTORS(uchar, unsigned char)
HAL_VECTORS(short, short) HAL_VECTORS(ushort, unsigned short)
HAL_VECTORS(int, int) HAL_VECTORS(uint, unsigned) HAL_VECTORS(float, float)
template <> struct parameter<double2> : vector<double, 2> {};
template <> struct parameter<double3> : vector<double, 3> {};
#undef HAL_VECTORS

template <class... Parameters>
__device__ numbers<parameter<Parameters>::code...> parameters(void (*)(Parameters...));

template <long long X, long long Y = 1, long long Z = 1> using block = numbers<X, Y, Z>;

}  // namespace detail
}  // namespace hal
