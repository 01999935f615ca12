// bandattn for C#. Add this file to a project that allows unsafe code. The structs are those of
// bandattn.h, which documents them: each starts as zeros, with its struct_size set if it has one.
using System;
using System.Runtime.InteropServices;

namespace Bandattn
{
    public unsafe struct bandattn_error
    {
        public fixed byte message[512];
    }

    public unsafe struct bandattn_tensor
    {
        public void* data;
        public int dtype;
        public int rank;
        public fixed long shape[4];
        public fixed long stride[4];
    }

    public unsafe struct bandattn_int
    {
        public long value;
        public long given;
    }

    public unsafe struct bandattn_real
    {
        public double value;
        public long given;
    }

    public unsafe struct bandattn_per_seq
    {
        public bandattn_int all;
        public bandattn_tensor each;
    }

    public unsafe struct bandattn_band
    {
        public uint struct_size;
        public int causal;
        public long window;
        public bandattn_int left;
        public bandattn_int right;
        public long sink_tokens;
        public long chunk;
        public long align;
        public bandattn_per_seq q_offset;
        public bandattn_per_seq q_len;
        public bandattn_per_seq kv_start;
        public bandattn_per_seq kv_len;
        public bandattn_per_seq kv_origin;
        public bandattn_tensor key_range;
    }

    public unsafe struct bandattn_args
    {
        public uint struct_size;
        public int compute;
        public bandattn_tensor q;
        public bandattn_tensor k;
        public bandattn_tensor v;
        public bandattn_tensor @out;
        public bandattn_tensor lse;
        public bandattn_band* band;
        public bandattn_real scale;
        public double softcap;
        public bandattn_tensor sinks;
        public bandattn_tensor alibi_slopes;
        public bandattn_tensor mask;
        public bandattn_tensor cu_seqlens_q;
        public bandattn_tensor cu_seqlens_k;
        public bandattn_tensor block_table;
        public int ring;
        public int invariant;
        public double dropout;
        public ulong seed;
        public void* workspace;
        public ulong workspace_size;
        public bandattn_tensor mask_scale;
        public int k_format;
        public int v_format;
        public bandattn_tensor k_scale;
        public bandattn_tensor v_scale;
        public bandattn_tensor key_blocks;
        public fixed long block_size[2];
        public IntPtr should_stop;
        public void* user;
        public bandattn_tensor dropout_mask;
    }

    public unsafe struct bandattn_append_args
    {
        public uint struct_size;
        public int ring;
        public bandattn_tensor k_cache;
        public bandattn_tensor v_cache;
        public bandattn_tensor k;
        public bandattn_tensor v;
        public bandattn_per_seq at;
        public bandattn_tensor cu_seqlens;
        public bandattn_tensor block_table;
        public int k_format;
        public int v_format;
        public bandattn_tensor k_scale;
        public bandattn_tensor v_scale;
        public int compute_k_scale;
        public int compute_v_scale;
    }

    public static unsafe class Native
    {
        public const int BANDATTN_VERSION_NUMBER = 2000;
        public const int BANDATTN_OK = 0;
        public const int BANDATTN_BAD_VALUE = 1;
        public const int BANDATTN_BAD_TYPE = 2;
        public const int BANDATTN_UNSUPPORTED = 3;
        public const int BANDATTN_F32 = 1;
        public const int BANDATTN_F16 = 2;
        public const int BANDATTN_BF16 = 3;
        public const int BANDATTN_I32 = 6;
        public const int BANDATTN_TOP_LEFT = 1;
        public const int BANDATTN_BOTTOM_RIGHT = 2;

        [DllImport("bandattn")]
        public static extern int bandattn_version_number();

        [DllImport("bandattn")]
        public static extern uint bandattn_struct_size(string name);

        [DllImport("bandattn")]
        public static extern int bandattn_set_num_threads(int count, bandattn_error* error);

        [DllImport("bandattn")]
        public static extern int bandattn_attention(
            void* context, bandattn_args* args, bandattn_error* error);

        [DllImport("bandattn")]
        public static extern int bandattn_append(
            void* context, bandattn_append_args* args, bandattn_error* error);
    }

    /// <summary>A refused call. The message names the argument, its value and the rule.</summary>
    public sealed class BandattnException : Exception
    {
        public readonly int Status;

        public BandattnException(int status, string message) : base(message) { Status = status; }
    }

    /// <summary>A row-major array of (batch, tokens, heads, channels), pinned until it is disposed.
    /// </summary>
    public sealed unsafe class Tensor : IDisposable
    {
        GCHandle pin;
        readonly bandattn_tensor view;

        public Tensor(float[] data, params int[] shape) : this(data, Native.BANDATTN_F32, shape) { }

        public static Tensor OfF16(ushort[] bits, params int[] shape) =>
            new Tensor(bits, Native.BANDATTN_F16, shape);

        public static Tensor OfBf16(ushort[] bits, params int[] shape) =>
            new Tensor(bits, Native.BANDATTN_BF16, shape);

        Tensor(Array data, int dtype, int[] shape)
        {
            if (shape.Length > 4) throw new ArgumentException("a tensor has at most 4 axes");
            var own = new bandattn_tensor { dtype = dtype, rank = shape.Length };
            long count = 1;
            for (int axis = shape.Length - 1; axis >= 0; axis--)
            {
                own.shape[axis] = shape[axis];
                own.stride[axis] = count;
                count = checked(count * shape[axis]);
            }
            if (count != data.LongLength)
                throw new ArgumentException(
                    $"{data.LongLength} elements cannot have the shape ({string.Join(", ", shape)})");
            pin = GCHandle.Alloc(data, GCHandleType.Pinned);
            own.data = (void*)pin.AddrOfPinnedObject();
            view = own;
        }

        public bandattn_tensor View
        {
            get
            {
                if (!pin.IsAllocated) throw new ObjectDisposedException(nameof(Tensor));
                return view;
            }
        }

        public void Dispose()
        {
            if (pin.IsAllocated) pin.Free();
        }
    }

    public struct Options
    {
        public bool Causal;
        /// <summary>Causal over so many keys, the query's own included. 0 is no window.</summary>
        public int Window;
        /// <summary>The first query's position. Required with Causal or Window, except in plain
        /// self-attention.</summary>
        public long? QueryOffset;
        /// <summary>The keys in use, in a cache with room for more.</summary>
        public long? KvLength;
        /// <summary>The default is 1 / sqrt(channels).</summary>
        public double? Scale;
        public double Softcap;
        /// <summary>One logit for each query head.</summary>
        public Tensor Sinks;
    }

    public static unsafe class Library
    {
        /// <summary>Requires that the loaded library has all that this file declares.</summary>
        public static void CheckVersion()
        {
            int version = Native.bandattn_version_number();
            if (version < Native.BANDATTN_VERSION_NUMBER ||
                Native.bandattn_struct_size(nameof(bandattn_args)) < sizeof(bandattn_args))
                throw new BandattnException(
                    Native.BANDATTN_UNSUPPORTED,
                    $"bandattn has version number {version}: this binding needs " +
                    Native.BANDATTN_VERSION_NUMBER);
        }

        /// <summary>k and v may have fewer heads than q, as in GQA.</summary>
        public static void Attention(Tensor q, Tensor k, Tensor v, Tensor output, Options options)
        {
            var band = new bandattn_band
            {
                struct_size = (uint)sizeof(bandattn_band),
                causal = options.Causal ? 1 : 0,
                window = options.Window,
                q_offset = ForAll(options.QueryOffset),
                kv_len = ForAll(options.KvLength),
            };
            var args = new bandattn_args
            {
                struct_size = (uint)sizeof(bandattn_args),
                q = q.View,
                k = k.View,
                v = v.View,
                @out = output.View,
                band = &band,
                scale = { value = options.Scale ?? 0, given = options.Scale.HasValue ? 1 : 0 },
                softcap = options.Softcap,
            };
            if (options.Sinks != null) args.sinks = options.Sinks.View;
            var error = new bandattn_error();
            Check(Native.bandattn_attention(null, &args, &error), &error);
        }

        /// <summary>Stores new keys and values from position `at` on, in the caches' type.</summary>
        public static void Append(Tensor kCache, Tensor vCache, Tensor k, Tensor v, long at)
        {
            var args = new bandattn_append_args
            {
                struct_size = (uint)sizeof(bandattn_append_args),
                k_cache = kCache.View,
                v_cache = vCache.View,
                k = k.View,
                v = v.View,
                at = ForAll(at),
            };
            var error = new bandattn_error();
            Check(Native.bandattn_append(null, &args, &error), &error);
        }

        static bandattn_per_seq ForAll(long? value) =>
            new bandattn_per_seq { all = { value = value ?? 0, given = value.HasValue ? 1 : 0 } };

        static void Check(int status, bandattn_error* error)
        {
            if (status != Native.BANDATTN_OK)
                throw new BandattnException(status, Marshal.PtrToStringAnsi((IntPtr)error));
        }
    }
}
