foreach(dialect IN ITEMS NN Pipe)
  string(TOLOWER ${dialect} name)
  gpipe_tablegen(gpipe_${name}_generated ${name}/${dialect}Ops.td ${name}
    Dialect.h.inc "-gen-dialect-decls -dialect=${name}"
    Dialect.cpp.inc "-gen-dialect-defs -dialect=${name}"
    Ops.h.inc -gen-op-decls
    Ops.cpp.inc -gen-op-defs)
  gpipe_tablegen(gpipe_${name}_base_generated ${name}/${dialect}Base.td ${name}
    Attributes.h.inc "-gen-attrdef-decls -attrdefs-dialect=${name}"
    Attributes.cpp.inc "-gen-attrdef-defs -attrdefs-dialect=${name}"
    Enums.h.inc -gen-enum-decls
    Enums.cpp.inc -gen-enum-defs
    Interfaces.h.inc -gen-op-interface-decls
    Interfaces.cpp.inc -gen-op-interface-defs)
endforeach()

gpipe_mlir_library(gpipe_nn
  nn/Builder.cpp nn/CustomGradients.cpp nn/Dialect.cpp nn/Folders.cpp nn/Gradients.cpp nn/Numbers.cpp nn/Verifiers.cpp
  LINK MLIRSideEffectInterfaces MLIRInferTypeOpInterface)

gpipe_mlir_library(gpipe_pipe
  pipe/Costs.cpp pipe/Dialect.cpp pipe/KernelVerifiers.cpp pipe/ProgramVerifiers.cpp
  LINK gpipe_nn)
