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

gpipe_library(nn LINK MLIRSideEffectInterfaces MLIRInferTypeOpInterface)
gpipe_library(pipe USES nn)
